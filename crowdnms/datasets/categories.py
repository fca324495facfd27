"""The classes that labels name, and the choice of the one to score."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping

NO_CLASS = -(2**62)  # of a box that names none, in a file where others do
_PEOPLE = ("person", "pedestrian", "people", "human")


def plain(name: object) -> str:
    return str(name).strip().casefold()


def means_people(name: object) -> bool:
    return plain(name) in _PEOPLE


@dataclasses.dataclass(frozen=True)
class Categories:
    names: Mapping[int, str]  # of every class in the file; empty text where it gives none
    chosen: int | None  # the one class that is scored, or None for all
    are_numbered: bool = True  # False where the file has only names, and the numbers are ours

    def title(self, number: int) -> str:
        return self.names[number] or str(number)

    def find(self, wanted: object, among: Collection[int] | None = None) -> int | None:
        """A class by name or number. The exact name goes first, then any letter case."""
        numbers = [n for n in self.names if among is None or n in among]
        fits = itertools.chain(
            (n for n in numbers if self.names[n] == str(wanted)),
            (n for n in numbers if plain(self.names[n]) == plain(wanted)),
            (n for n in numbers if self.are_numbered and str(n) == str(wanted)),
        )
        return next(fits, None)

    def listed(self) -> str:
        shown = [repr(self.title(n)) for n in itertools.islice(self.names, 20)]
        more = len(self.names) - len(shown)
        return ", ".join(shown) + (f" and {more:,} more" if more else "")

    def choose(self, wanted: object, used: Collection[int], usual: str = "person") -> "Categories":
        """Settle on `wanted`, or by default on the only class, else on the `usual` one."""
        if not self.are_numbered and str(wanted).isdecimal() and self.find(wanted) is None:
            wanted = None  # the number is for the results
        name = usual if wanted is None else wanted
        options = [self.find(name, used)]
        if wanted is None and len(used or self.names) == 1 and self.find(name) is None:
            options += used or self.names
        if wanted is None and len(used) == 1:
            options += [n for n in used if means_people(self.names[n])]
        options.append(self.find(name))
        if len(self.names) == 1 and means_people(name):
            options += [n for n, own in self.names.items() if means_people(own)]
        chosen = next((n for n in options if n is not None), None)
        if chosen is None:
            raise ValueError(f"has no category {name!r}; give --category one of {self.listed()}")
        return dataclasses.replace(self, chosen=chosen)


PEOPLE_ONLY = Categories({0: "person"}, 0, are_numbered=False)
