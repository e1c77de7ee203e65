# extends: fast
# A starting point without data: the default backbone on smaller images, which take half the time.
data: {image_size: 154}
