"""Every rule. Nothing is used unless it is listed here and z3 proves it."""

from nautilus.rewrites.rules import contractions, factors, masks, scales

RULES = (*scales.RULES, *masks.RULES, *factors.RULES, *contractions.RULES)
