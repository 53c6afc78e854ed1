//! Reads a kernel's text, statement by statement.

use super::decoder::Decoder;
use super::instructions;
use super::kernel::Kernel;
use super::module_variables::ModuleVariables;
use super::opcode::{Opcode, Space, Type};
use super::syntax::{Tokens, quote_line};
use super::warp::Action;
use crate::address_space::AddressSpace;
use crate::error::{Result, require, violation};

/// Decodes the kernel whose parameters start at `position` in the module's `text`.
pub fn decode(
    text: &str,
    variables: &ModuleVariables,
    name: &str,
    position: usize,
    addresses: &AddressSpace,
) -> Result<Kernel> {
    let mut decoder = Decoder::new(text, variables, name, position, addresses);
    match entry(&mut decoder, &mut Tokens::new(text, position)) {
        Ok(()) => Ok(decoder.kernel),
        Err(error) => Err(error.within(quote_line(text, decoder.position))),
    }
}

fn entry<'a>(decoder: &mut Decoder<'a>, tokens: &mut Tokens<'a>) -> Result {
    header(decoder, tokens)?;
    decoder.open_scope();
    while decoder.has_open_scope() {
        tokens.skip_space();
        (decoder.position, decoder.guard) = (tokens.position, None);
        statement(decoder, tokens)?;
    }
    decoder.emit(Action::Exit);
    decoder.resolve_branches()
}

fn header<'a>(decoder: &mut Decoder<'a>, tokens: &mut Tokens<'a>) -> Result {
    if tokens.eat('(') {
        let parameters = tokens.list(')', |tokens| {
            require!(tokens.next() == ".param", InvalidPtx, "expected `.param`");
            tokens.variable(Space::Parameter)
        })?;
        for parameter in parameters {
            decoder.kernel.parameter_bytes.push(parameter.bytes as usize);
            decoder.declare_variable(&parameter)?;
        }
    }
    while !tokens.eat('{') {
        let directive = tokens.next();
        let mut shape = [1; 3];
        for size in &mut shape {
            *size = tokens.integer()? as u32;
            if !tokens.eat(',') {
                break;
            }
        }
        match directive {
            ".maxntid" => decoder.kernel.max_threads = Some(shape.into_iter().map(u64::from).product()),
            ".reqntid" => decoder.kernel.required_block = Some(shape),
            ".minnctapersm" | ".maxnctapersm" | ".maxnreg" => {}
            _ => return Err(violation!(InvalidPtx, "unknown directive `{directive}`")),
        }
    }
    Ok(())
}

fn statement<'a>(decoder: &mut Decoder<'a>, tokens: &mut Tokens<'a>) -> Result {
    match tokens.next() {
        "{" => decoder.open_scope(),
        "}" => decoder.close_scope(),
        ".pragma" => tokens.skip_past(";"),
        ".loc" => tokens.skip_past("\n"),
        word if word.starts_with(".reg") => {
            let ty = if word == ".reg" { tokens.next() } else { &word[".reg".len()..] };
            let ty = ty.strip_prefix('.').and_then(Type::parse);
            let ty = ty.ok_or_else(|| violation!(InvalidPtx, "unknown type of register"))?;
            let declared = tokens.list(';', |tokens| {
                let name = tokens.next();
                let count = if tokens.eat('<') { tokens.list('>', Tokens::integer)?.pop() } else { None };
                Ok((name, count))
            })?;
            for (name, count) in declared {
                decoder.declare_register(name, ty, count);
            }
        }
        word if word.starts_with('.') => {
            let space = Space::parse(&word[1..]).filter(|&space| space != Space::Parameter);
            let space =
                space.ok_or_else(|| violation!(InvalidPtx, "unknown directive `{word}` in a kernel"))?;
            decoder.declare_variable(&tokens.variable(space)?)?;
            tokens.expect(';')?;
        }
        "@" => {
            let wanted = !tokens.eat('!');
            decoder.guard = Some((decoder.register(tokens.next())?.low, wanted));
            instruction(decoder, tokens.next(), tokens)?;
        }
        label if tokens.eat(':') => decoder.define_label(label)?,
        opcode => instruction(decoder, opcode, tokens)?,
    }
    Ok(())
}

fn instruction<'a>(decoder: &mut Decoder<'a>, text: &'a str, tokens: &mut Tokens<'a>) -> Result {
    let mut opcode = Opcode::new(text);
    // The operands of a call have a syntax of their own, which must not hide the real reason.
    require!(opcode.name != "call", InvalidPtx, "unknown instruction `{text}`");
    instructions::decode(decoder, &mut opcode, &tokens.list(';', Tokens::operand)?)?;
    require!(opcode.is_understood(), InvalidPtx, "unknown instruction `{text}`");
    Ok(())
}
