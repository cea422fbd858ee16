from tests.engine.interpreter import interpret_triton

interpret_triton()
