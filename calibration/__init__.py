"""How often findings are wrong, how often they are missed, and whether errors are honest."""
