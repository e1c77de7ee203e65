# Training as a Keras tutorial does it: one head, a constant rate, and no standardizing, smoothing or class weights.
model: {head: {ensemble_size: 1, standardize: false}}
training: {schedule: constant, label_smoothing: 0, class_weights: none}
