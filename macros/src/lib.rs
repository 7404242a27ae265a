//! The `pde!` and `include_pde!` macros. Use them through the `raphson` crate, which documents them.
//!
//! They hold no logic of their own: tokens become text, the ordinary compiler runs, and its output becomes tokens.

mod expand;
mod text;

use std::path::PathBuf;

use proc_macro::TokenStream;
use proc_macro2::{Span, TokenTree};
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::{Attribute, Ident, LitStr, Token, Visibility};
use text::Text;

/// `#[attributes] pub struct Name`.
struct Header {
    attributes: Vec<Attribute>,
    visibility: Visibility,
    name: Ident,
}

impl Parse for Header {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let (attributes, visibility) = (input.call(Attribute::parse_outer)?, input.parse()?);
        input.parse::<Token![struct]>()?;
        Ok(Self { attributes, visibility, name: input.parse()? })
    }
}

#[proc_macro]
pub fn pde(input: TokenStream) -> TokenStream {
    let tokens: Vec<TokenTree> = proc_macro2::TokenStream::from(input).into_iter().collect();
    let first_end = tokens.iter().position(|token| matches!(token, TokenTree::Punct(punct) if punct.as_char() == ';'));
    let (first, rest) = tokens.split_at(first_end.unwrap_or(tokens.len()));
    if !first.iter().any(|token| matches!(token, TokenTree::Ident(word) if word == "struct")) {
        return operator(&Text::new(&tokens)).into();
    }
    let header: Header = match syn::parse2(first.iter().cloned().collect()) {
        Ok(header) => header,
        Err(error) => return error.into_compile_error().into(),
    };
    let text = Text::new(rest);
    match raphson_dsl::compile(&text.source) {
        Ok(compiled) => expand::problem(&header, &compiled.program, &quote!(#text), "pde!", ""),
        Err(diagnostics) => expand::expand_fallback(&header, &text.source, text.errors(&diagnostics)),
    }
    .into()
}

fn operator(text: &Text) -> proc_macro2::TokenStream {
    let errors = match raphson_dsl::compile(&text.source) {
        Ok(compiled) if compiled.program.is_operator => return expand::operator(&compiled.program),
        Ok(_) => {
            error(Span::call_site(), "a problem with declarations needs a name\nhelp: start with `pub struct Name;`")
        }
        Err(diagnostics) => text.errors(&diagnostics),
    };
    quote! {{ #errors }}
}

#[proc_macro]
pub fn include_pde(input: TokenStream) -> TokenStream {
    let arguments = |input: ParseStream| {
        let (header, _, path) = (input.parse::<Header>()?, input.parse::<Token![,]>()?, input.parse::<LitStr>()?);
        input.parse::<Option<Token![,]>>()?;
        Ok((header, path))
    };
    let (header, literal) = syn::parse_macro_input!(input with arguments);
    let name = literal.value();
    let path = PathBuf::from(std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join(&name);
    let source = match std::fs::read_to_string(&path) {
        Ok(source) => source,
        Err(cause) => {
            let message =
                format!("cannot read `{name}`: {cause}\nhelp: the path is relative to the crate's Cargo.toml");
            return expand::expand_fallback(&header, "", error(literal.span(), &message)).into();
        }
    };
    // Including the text is also what makes cargo rebuild when the file changes.
    let (file, directory) = (path.to_string_lossy(), path.parent().unwrap_or(&path).to_string_lossy());
    match raphson_dsl::compile(&source) {
        Ok(compiled) => {
            expand::problem(&header, &compiled.program, &quote!(::core::include_str!(#file)), &name, &directory)
        }
        Err(diagnostics) => {
            let messages = diagnostics.iter().map(|diagnostic| diagnostic.render(&source, &name));
            let errors = messages.map(|message| error(literal.span(), message.trim_start_matches("error: ")));
            expand::expand_fallback(&header, &source, errors.collect())
        }
    }
    .into()
}

fn error(span: Span, message: &str) -> proc_macro2::TokenStream {
    syn::Error::new(span, message).into_compile_error()
}
