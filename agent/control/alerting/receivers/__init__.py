"""The routes by which alerts leave the server. `catalog.py` lists them."""
