"""What do we assume of others' private code? One module for each library.

No other module uses a private name of PyMC, PyTensor, nutpie or Bambi. tests/test_compat.py
checks that, and each assumption made here.
"""
