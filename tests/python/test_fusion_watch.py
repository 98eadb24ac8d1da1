"""The extension's check of facts, which differs by Python's version. It needs no PyTorch."""

from weakref import ref

import pytest

from packmul import _native


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def _replace_inner(table):
    table["outer"].inner = Thing(value=Thing())


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.update(number=2.0),
        lambda table: table.update(absent=1),
        lambda table: table.pop("weak"),
        lambda table: table.update(weak=Thing()),
        lambda table: table.update(outer=0),
        lambda table: table.pop("outer"),
        lambda table: table["sized"].update(more=1),
        lambda table: table.update(sized=[]),
        lambda table: setattr(table["outer"], "name", "other"),
        lambda table: delattr(table["outer"], "inner"),
        lambda table: setattr(table["outer"], "inner", 0),
        lambda table: setattr(table["outer"], "__class__", type("Other", (), {})),
        _replace_inner,
    ],
)
def test_facts_hold_until_one_changes(change):
    value = Thing()
    table = {"number": 1.0, "weak": Thing(), "sized": {}}
    table["outer"] = Thing(name="outer", inner=Thing(value=value))
    listed = [
        (table, "number", table["number"]),
        (table, "absent", None),
        (table, "weak", ref(table["weak"])),
        (table, "sized", None, 0),
        (table, "outer", "inner", "__dict__", "value", value),
        (ref(table["outer"]), "name", table["outer"].name),
        (ref(table["outer"]), "__class__", ref(Thing)),
    ]
    facts = _native.Facts(listed)
    assert facts.hold()
    table["unwatched"], table["outer"].inner = 1, Thing(value=value)
    assert facts.hold()
    assert facts.hold()
    change(table)
    assert not facts.hold()
    assert not facts.hold()


def test_a_path_is_followed_through_an_item_that_was_replaced():
    table = {"item": Thing(value=(value := Thing()))}
    facts = _native.Facts(listed := [(table, "item", "value", value)])
    assert facts.hold()
    table["item"] = Thing(value=listed[0][-1])
    assert facts.hold()
    table["item"].value = Thing()
    assert not facts.hold()
