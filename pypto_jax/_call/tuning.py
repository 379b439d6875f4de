"""The methods of a kernel that choose its tiles."""


class Tunable:
    pass
