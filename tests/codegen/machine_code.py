"""Reading machine code for writes to the operands of products that are still running."""

import re

_WRITE = re.compile(r"(?:@!?U?P\w+ )?(?!ST|RED|R2UR)([A-Z][\w.]*) (?:U?P\w+, )?R(\d+)")


def _written(instruction):
    if not (found := _WRITE.match(instruction)):
        return set()
    name, first = found[1], int(found[2])
    count = 4 if re.search(r"\.128|LDSM.*\.4$", name) else 2 if re.search(r"\.64|WIDE|CS2R|LDSM.*\.2$", name) else 1
    return set(range(first, first + count))


def clobbered_operands(sass):
    """The instructions that, on some path, write a register of a left operand before its product is awaited."""
    code, places = [], {}
    for label, address, text in re.findall(r"^(\.L_x_\d+):|/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", sass, re.MULTILINE):
        places[label or int(address, 16)] = len(code)
        code += [text] * bool(text)
    found, seen, pending = set(), set(), [(0, (), frozenset())]
    while pending:
        if (state := pending.pop()) in seen or state[0] == len(code):
            continue
        seen.add(state)
        place, groups, issued = state
        text = code[place]
        if "GMMA" in text:
            left = re.search(r"GMMA\S* R\d+, R(\d+),", text)
            issued |= frozenset(range(int(left[1]), int(left[1]) + 4) if left else ())
            groups, issued = ((*groups[-15:], issued), frozenset()) if "gsb0" in text else (groups, issued)
        elif wait := re.search(r"DEPBAR.LE gsb0, 0x(\w+)", text):
            groups = groups[max(len(groups) - int(wait[1], 16), 0) :]
        elif not _written(text).isdisjoint(issued.union(*groups)):
            found.add(text)
        if branch := re.search(r"\bBRA\b.*?(\.L_x_\d+|0x\w+)", text):
            pending.append((places[branch[1] if branch[1][0] == "." else int(branch[1], 16)], groups, issued))
        if not re.match(r"EXIT|BRA (`|0x)", text):
            pending.append((place + 1, groups, issued))
    return sorted(found)
