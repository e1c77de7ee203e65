# kerasrecipes run pets_species_dinov2
# Better: the default recipe on cat or dog.
extends: parts/pets_species.yaml
