"""Reading configs: reader -> tree -> grid -> resolved. `loader` joins the steps."""
