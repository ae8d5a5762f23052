"""What the driver reports of an H200, for planning without one."""

from ostinato.plan import Device

H200 = Device("cuda", 90, 132, 232448, (132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7))
