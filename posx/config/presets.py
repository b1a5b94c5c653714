from posx.config.parse import expanded as expanded
