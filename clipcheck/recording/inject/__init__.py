"""This folder is put on a recorded job's PYTHONPATH, so it must hold no module but `sitecustomize`."""
