"""A layer's activation: its `function`, the `passes` that apply it, and their `gradients`."""
