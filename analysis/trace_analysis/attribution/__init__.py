"""What made a skill change: which parts of the model, and which training examples."""
