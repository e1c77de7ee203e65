# Cat or dog on Oxford-IIIT Pet, split 70/10/20 over all its images rather than by the official halves.
data:
  tfds: oxford_iiit_pet
  label: species
  split: {pooled: true, validation: 0.1, test: 0.2}
