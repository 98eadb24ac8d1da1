"""The package loads its parts on first use, so any of them may be the first."""


def test_each_lazy_module_imports_first(run_python):
    code = """
        import os, traceback, torch, torch._dynamo, packmul

        names = [names[0] for names in packmul._LAZY_NAMES.values()]
        for name in (*names, *packmul._LAZY_PACKAGES, "compat.PostQuantWeight"):
            if os.fork() == 0:  # which saves importing PyTorch each time
                try:
                    eval(f"packmul.{name}")
                except Exception:
                    print(name, traceback.format_exc(), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0, name
    """
    assert run_python(code) == ""
