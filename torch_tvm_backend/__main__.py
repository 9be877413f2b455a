from torch_tvm_backend.tools.cli import main

if __name__ == "__main__":
    main()
