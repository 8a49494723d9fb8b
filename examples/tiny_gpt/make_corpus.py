"""Prints corpus.txt: the log of an imaginary lock on an imaginary canal."""

import random

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
SKIES = ["clear", "grey", "misty", "wet", "windy", "cold"]
COLOURS = ["green", "black", "red", "blue", "white"]
BOATS = ["barge", "tug", "ferry", "narrowboat", "dredger"]
CARGOES = ["coal", "salt", "timber", "grain", "slate", "wool", "apples"]
COUNTS = ["two", "three", "four", "five", "six"]


def main() -> None:
    pick = random.Random(1).choice
    for day in range(140):
        boat = pick(BOATS)
        way, gate, change = pick([("up", "upper", "rose"), ("down", "lower", "fell")])
        print(
            f"{DAYS[day % 7]} was {pick(SKIES)}. A {pick(COLOURS)} {boat} came {way} with {pick(CARGOES)}. "
            f"We opened the {gate} sluice, the water {change} {pick(COUNTS)} feet, and the {boat} went on."
        )


if __name__ == "__main__":
    main()
