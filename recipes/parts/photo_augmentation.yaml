# Changes that leave the subject of an ordinary photo what it was.
augment: {flip: horizontal, rotation: 20, zoom: 0.15, shift: 0.1, brightness: 0.1, contrast: 0.1}
