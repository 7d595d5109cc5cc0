"""Alchemy: stones on the corners of a cube, and potions that move them along its edges."""
