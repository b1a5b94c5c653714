"""From a config to its runs."""

from posx.config.load import load_parts, load_study, override_eval

__all__ = ["load_parts", "load_study", "override_eval"]
