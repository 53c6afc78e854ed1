//! A module's text, and where its kernels and variables are in it.

use std::sync::{Arc, OnceLock};

use super::decode::decode;
use super::kernel::Kernel;
use super::module_variables::ModuleVariables;
use super::opcode::Space;
use super::syntax::{Tokens, quote_line};
use crate::address_space::AddressSpace;
use crate::error::{Result, require, violation};

/// The newest PTX that a driver for CUDA 12.0 reads.
const NEWEST_VERSION: (u32, u32) = (8, 0);

pub struct Module {
    pub device: usize,
    /// The compute capability that the module was compiled for.
    pub target: (u32, u32),
    pub entries: Vec<Entry>,
    pub(super) text: String,
    variables: ModuleVariables,
}

pub struct Entry {
    pub name: String,
    /// Where the kernel's parameters start in the module's text.
    position: usize,
    kernel: OnceLock<Result<Arc<Kernel>>>,
}

impl Module {
    /// Reads the declarations, and skips the body of each kernel.
    pub fn parse(text: &str, device: usize) -> Result<Self> {
        let mut module = Self {
            device,
            target: (0, 0),
            entries: Vec::new(),
            text: text.to_owned(),
            variables: ModuleVariables::new(device),
        };
        let mut tokens = Tokens::new(text, 0);
        require!(
            tokens.peek() == ".version",
            InvalidPtx,
            "the image is not PTX, which starts with `.version`"
        );
        while !tokens.peek().is_empty() {
            module
                .declaration(&mut tokens)
                .map_err(|error| error.within(quote_line(text, tokens.position)))?;
        }
        require!(module.target != (0, 0), InvalidPtx, "the module has no `.target`");
        Ok(module)
    }

    fn declaration(&mut self, tokens: &mut Tokens) -> Result {
        match tokens.next() {
            ".version" => {
                let version =
                    tokens.next().split_once('.').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
                let is_known = version.is_some_and(|version| version <= NEWEST_VERSION);
                require!(is_known, UnsupportedPtxVersion, "the PTX is newer than the driver");
            }
            ".target" => {
                let number = tokens.next().strip_prefix("sm_").and_then(|number| number.parse::<u32>().ok());
                let number = number.ok_or_else(|| violation!(InvalidPtx, "unknown target"))?;
                self.target = (number / 10, number % 10);
            }
            ".address_size" => require!(tokens.integer()? == 64, InvalidPtx, "addresses must have 64 bits"),
            ".file" => tokens.skip_past("\n"),
            ".pragma" => tokens.skip_past(";"),
            ".visible" | ".extern" | ".weak" => {}
            ".section" => tokens.skip_body()?,
            // A kernel that calls the function is refused when it is decoded.
            ".func" => {
                while !matches!(tokens.peek(), "{" | ";" | "") {
                    tokens.next();
                }
                if !tokens.eat(';') {
                    tokens.skip_body()?;
                }
            }
            ".entry" => {
                let name = tokens.next().to_owned();
                self.entries.push(Entry { name, position: tokens.position, kernel: OnceLock::new() });
                tokens.skip_body()?;
            }
            word => {
                let space = word.strip_prefix('.').and_then(Space::parse);
                let variable =
                    tokens.variable(space.ok_or_else(|| violation!(InvalidPtx, "unexpected `{word}`"))?)?;
                self.variables.declared.insert(variable.name.clone(), variable);
                tokens.expect(';')?;
            }
        }
        Ok(())
    }

    /// Decodes a kernel the first time that it is asked for.
    pub fn kernel(&self, entry: &Entry, addresses: &AddressSpace) -> Result<Arc<Kernel>> {
        let kernel = entry.kernel.get_or_init(|| {
            decode(&self.text, &self.variables, &entry.name, entry.position, addresses).map(Arc::new)
        });
        kernel.clone().map_err(|error| error.within(format!("kernel {}", entry.name)))
    }

    pub fn free_variables(&self, addresses: &AddressSpace) {
        self.variables.free(addresses);
    }
}
