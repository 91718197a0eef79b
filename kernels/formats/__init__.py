"""The weight formats, a file for each family: its planes, its repacking, its decoder, and that decoder's reference."""
