"""Tells griffe, which reads the source without running it, what the reference needs to know."""

import griffe


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """An example is shown as code only under the heading "Examples"."""
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_class_members(self, *, cls, **_):
        """Pytrees and flax modules are dataclasses, and a class may borrow the `__init__` of its base."""
        if "__init__" in cls.attributes:
            cls.members["__init__"] = cls.parent.classes[cls.bases[0].name].members["__init__"]
        elif any(str(each) in ("pytree", "nn.Module") for each in [*cls.bases, *(d.value for d in cls.decorators)]):
            cls.decorators.append(griffe.Decorator(griffe.ExprName("dataclasses.dataclass"), lineno=0, endlineno=0))
