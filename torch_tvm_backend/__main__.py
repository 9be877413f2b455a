from torch_tvm_backend.cli import main

if __name__ == "__main__":
    main()
