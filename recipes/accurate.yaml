# extends: accurate
# A starting point without data: a larger backbone on larger images, for fewer errors in several times the time.
data: {image_size: 280}
model: {backbone: dinov2_base}
