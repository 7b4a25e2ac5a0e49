"""`driftmatrix repro`: a failing cell, made as small as it can be, in a folder that can be handed over."""
