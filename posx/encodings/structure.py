from posx.encodings.positions import coordinates as coordinates  # TEMPORARY
