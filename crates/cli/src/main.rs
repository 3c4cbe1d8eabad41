//! The `tidegate` binary. The commands are implemented in `lib.rs`.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    tidegate_cli::main(std::env::args_os(), &tidegate_cli::connect).into()
}
