"""Each check by its name, as a function of the mesh and a folder for checkpoints."""

from ranks import checkpoints, frozen, prepared


def without_folder(check):
    return lambda mesh, _: check(mesh)


CHECKS = {
    name.removeprefix("check_"): check if module is checkpoints else without_folder(check)
    for module in (frozen, prepared, checkpoints)
    for name, check in vars(module).items()
    if name.startswith("check_")
}
