"""Several roles in one process."""

from collections.abc import Mapping
from contextlib import ExitStack

from rl_controller.worker import ClassWithInitArgs, Worker


class FusedWorker(Worker):
    """Holds one worker per role. They are built in the order of `class_dict` and closed in reverse."""

    def __init__(self, class_dict: Mapping[str, ClassWithInitArgs] | None = None) -> None:
        roles: dict[str, Worker] = {}
        self._fused_roles = roles
        with ExitStack() as stack:
            stack.callback(roles.clear)
            for role, cls_with_init in (class_dict or {}).items():
                try:
                    roles[role] = cls_with_init.build(self.rank, self.world_size, roles)
                except Exception as error:
                    error.add_note(f"while building the role {role!r} ({cls_with_init.cls.__name__})")
                    raise
                stack.callback(roles[role].close)
            self._closing = stack.pop_all()

    def close(self) -> None:
        # A subclass may not have called __init__.
        vars(self).get("_closing", ExitStack()).close()


def create_colocated_worker_cls(class_dict: Mapping[str, ClassWithInitArgs]) -> ClassWithInitArgs:
    """What builds all these roles in each process of a group. `group.spawn(roles)` then gives a view of each."""
    if not class_dict or not all(isinstance(value, ClassWithInitArgs) for value in class_dict.values()):
        raise TypeError(f"class_dict must map one or more roles to a ClassWithInitArgs each, not {class_dict!r}")
    fused = ClassWithInitArgs(FusedWorker, class_dict=dict(class_dict))
    for role, cls_with_init in class_dict.items():
        for name, value in cls_with_init.options.items():
            if value is not None and fused.options.setdefault(name, value) != value:
                raise ValueError(f"the roles share a process, but {role!r} has another {name} than an earlier one")
    return fused


def role_classes(cls_with_init: ClassWithInitArgs) -> dict[str | None, type[Worker]]:
    """The class of each role, and under `None` that of the worker itself."""
    classes: dict[str | None, type[Worker]] = {None: cls_with_init.cls}
    if issubclass(cls_with_init.cls, FusedWorker):
        roles = cls_with_init.kwargs.get("class_dict", next(iter(cls_with_init.args), None))
        if isinstance(roles, Mapping):
            classes |= {role: value.cls for role, value in roles.items() if isinstance(value, ClassWithInitArgs)}
    return classes
