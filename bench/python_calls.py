"""The functions that calls.exs times and, run as a program, the bare Port that it compares with."""

import os

import gpu_mat


def nothing() -> None:
    pass


def echo(mat: gpu_mat.Mat) -> gpu_mat.Mat:
    return mat


def other(_mat: gpu_mat.Mat) -> gpu_mat.Mat:
    return gpu_mat.empty(1000, "float32")


if __name__ == "__main__":
    while packet := os.read(0, 4096):
        os.write(1, packet)
