"""Adam's constants, where nothing says otherwise."""

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
