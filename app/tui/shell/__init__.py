"""What every screen has around it: the palette, the keys that work everywhere, and the theme."""
