//! The items that the macros expand to.

use proc_macro2::{Ident, Literal, Span, TokenStream};
use quote::{format_ident, quote};
use raphson_dsl::emit::{RustTarget, rust_functions};
use raphson_dsl::{Program, Var};

use crate::Header;

/// A param's field. One named like a Rust keyword is raw, or where Rust allows no raw form, ends in `_`.
fn field(name: &str) -> Ident {
    match name {
        "self" | "Self" | "super" | "crate" => format_ident!("{name}_"),
        _ => Ident::new_raw(name, Span::call_site()),
    }
}

/// The struct of params, and its way to a task of `problem`.
fn expand_struct(header: &Header, params: &[(String, Option<f64>)], problem: TokenStream) -> TokenStream {
    let Header { attributes, visibility, name } = header;
    let fields: Vec<_> = params.iter().map(|param| field(&param.0)).collect();
    let docs = params.iter().map(|param| format!("The param `{}`.", param.0));
    let defaults = params.iter().map(|param| param.1.map_or(quote!(f64::NAN), |default| quote!(#default)));
    let body = if fields.is_empty() { quote!(;) } else { quote!({ #(#[doc = #docs] pub #fields: f64),* }) };
    quote! {
        #(#attributes)*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[allow(non_snake_case)]
        #visibility struct #name #body

        #[automatically_derived]
        #[allow(clippy::approx_constant)]
        impl ::core::default::Default for #name {
            fn default() -> Self {
                Self { #(#fields: #defaults),* }
            }
        }

        #[automatically_derived]
        impl ::raphson::Pde for #name {
            fn task(&self) -> ::raphson::Task {
                ::raphson::generated::task(#problem, &[#(self.#fields),*])
            }
        }
    }
}

pub fn problem(header: &Header, program: &Program, source: &TokenStream, name: &str, directory: &str) -> TokenStream {
    let (names, functions) = rust_functions(program, RustTarget::Lanes);
    let bytes = Literal::byte_string(&program.to_bytes());
    let problem = quote! {{
        mod kernels {
            use ::raphson::generated::*;
            #functions
            pub const ALL: &[Generated] = &[#(|job| run(job, #[inline(always)] |inputs, input| #names(inputs, input))),*];
        }
        static PROBLEM: ::std::sync::LazyLock<::raphson::Problem> =
            ::std::sync::LazyLock::new(|| ::raphson::generated::problem(#bytes, kernels::ALL, #source, #name, #directory));
        &PROBLEM
    }};
    let params: Vec<_> = program.params.iter().map(|param| (param.name.clone(), param.default)).collect();
    expand_struct(header, &params, problem)
}

/// After an error the struct is still there, so that its uses raise no false errors.
pub fn expand_fallback(header: &Header, source: &str, errors: TokenStream) -> TokenStream {
    let params: Vec<_> = raphson_dsl::declared_params(source).into_iter().map(|name| (name, None)).collect();
    expand_struct(header, &params, quote!({ #errors }))
}

pub fn operator(program: &Program) -> TokenStream {
    let equations = program.equations();
    let functions = raphson_dsl::emit::rust_items(program);
    let inputs = equations.tape.inputs.iter().map(|var| match *var {
        Var::Coordinate(axis) => quote!(point[#axis]),
        Var::Param(index) => quote!(params[#index]),
        Var::State(variable) => {
            let index = equations.variables.binary_search(&variable).unwrap_or_default();
            quote!(jet[#index])
        }
        Var::Normal(_) => unreachable!("an operator has no boundary"),
    });
    let coordinates = program.axes.iter().map(|axis| &axis.name);
    let params = program.params.iter().map(|param| &param.name);
    let jet = equations.variables.iter().map(|&variable| program.variable_name(variable));
    let residuals = 0..equations.residuals.len();
    let assignments = equations.jacobian.iter().zip(residuals.end..).map(|(entry, output)| {
        let (row, column) = (entry.residual, entry.variable);
        quote!(rows[(#row, #column)] = outputs[#output];)
    });
    let (residual_count, variable_count) = (residuals.end, equations.variables.len());
    quote! {{
        #[allow(dead_code)]
        mod kernels {
            #functions
        }
        ::raphson::generated::operator([#(#coordinates),*], [#(#params),*], [#(#jet),*], |point, params, jet| {
            let _ = (point, params);
            let outputs = kernels::equations(&[#(#inputs),*]);
            let mut rows = ::raphson::nalgebra::SMatrix::<f64, #residual_count, #variable_count>::zeros();
            #(#assignments)*
            (::raphson::nalgebra::SVector::from([#(outputs[#residuals]),*]), rows)
        })
    }}
}
