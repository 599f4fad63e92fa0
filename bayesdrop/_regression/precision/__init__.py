"""A normal posterior's precision matrix, in the form that is cheapest for the design's shape."""
