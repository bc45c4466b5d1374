"""From space.yaml to checked, frozen objects."""
