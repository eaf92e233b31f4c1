"""The order in which Jacobi's methods meet every pair: that of a round-robin tournament."""


def tournament(n: int) -> tuple[list[tuple[int, int]], list[int]]:
    """The pairs that a round rotates, and the row that then takes each number."""
    # All but the last of an even count sit in a circle, which turns by one after each round.
    circle = n - 1 + n % 2
    pairs = [(i, circle - 1 - i) for i in range(circle // 2)]
    pairs += [(circle // 2, n - 1)] if circle < n else []
    return pairs, [(i + 1) % circle if i < circle else i for i in range(n)]
