from posx.encodings.base import Encoding


class NoPE(Encoding):
    """No encoding: the control. Only the causal mask tells of order."""

    paper = "Haviv et al. 2022, arXiv:2203.16634"
