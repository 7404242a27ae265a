//! The symbolic value of an expression during checking: a number, a vector or a predicate.

use std::rc::Rc;

use super::complex::Complex;
use crate::diagnostic::Fallible;
use crate::expr::{Id, ZERO};
use crate::{Diagnostic, Span};

/// The maximum number of entries of a vector or matrix.
const MAX_ENTRY_COUNT: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    Number(Complex),
    /// Two or more elements of the same shape. A matrix is a vector of vectors.
    Vector(Rc<[Value]>),
    Predicate(Predicate),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Predicate {
    /// One or zero.
    pub holds: Id,
    /// Positive where it holds, and continuous, so that it gives a region's normals.
    pub level: Id,
}

impl From<Id> for Value {
    fn from(re: Id) -> Self {
        Self::Number(re.into())
    }
}

impl Value {
    /// A vector of one element is that element, so that `grad` and `div` work in one dimension.
    pub fn vector(mut elements: Vec<Value>, span: Span) -> Fallible<Self> {
        let shape = elements[0].shape();
        if elements.iter().any(|element| element.shape() != shape || matches!(element, Self::Predicate(_))) {
            return Err(Diagnostic::new(span, "the parts of a vector must be numbers, or vectors of one length"));
        }
        if elements.len() == 1 {
            return Ok(elements.remove(0));
        }
        if shape.len() > 1 || shape.iter().product::<usize>() * elements.len() > MAX_ENTRY_COUNT {
            let message = format!("this is past the limit of a vector or matrix of {MAX_ENTRY_COUNT} numbers");
            return Err(Diagnostic::new(span, message));
        }
        Ok(Self::Vector(elements.into()))
    }

    fn shape(&self) -> Vec<usize> {
        match self {
            Self::Vector(elements) => [vec![elements.len()], elements[0].shape()].concat(),
            _ => Vec::new(),
        }
    }

    pub fn describe(&self) -> String {
        match (self, self.shape().as_slice()) {
            (Self::Predicate(_), _) => "a comparison".to_owned(),
            (_, [length]) => format!("a vector of {length}"),
            (_, [rows, columns]) => format!("a {rows} by {columns} matrix"),
            _ => "a number".to_owned(),
        }
    }

    pub fn elements(&self) -> &[Value] {
        match self {
            Self::Vector(elements) => elements,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn number(&self, span: Span) -> Fallible<Complex> {
        let diagnostic = || Diagnostic::new(span, format!("expected a number, found {}", self.describe()));
        match self {
            Self::Number(number) => Ok(*number),
            Self::Predicate(_) => Err(diagnostic().hint("`if(COND, 1, 0)` makes a number of it")),
            Self::Vector(_) => Err(diagnostic()),
        }
    }

    pub fn real(&self, span: Span) -> Fallible<Id> {
        let number = self.number(span)?;
        if number.im != ZERO {
            return Err(Diagnostic::new(span, "expected a real number, found a complex one")
                .hint("take its `re`, `im` or `abs`"));
        }
        Ok(number.re)
    }

    pub fn predicate(&self, span: Span) -> Fallible<Predicate> {
        match self {
            Self::Predicate(predicate) => Ok(*predicate),
            _ => Err(Diagnostic::new(span, format!("expected a comparison, found {}", self.describe()))
                .hint("compare with `<`, `<=`, `>` or `>=`, as in `x < 0.5`")),
        }
    }

    /// Every number in it, row by row.
    pub fn numbers(&self, span: Span) -> Fallible<Vec<Complex>> {
        self.elements().iter().flat_map(Value::elements).map(|element| element.number(span)).collect()
    }

    pub fn map(&self, span: Span, transform: &mut impl FnMut(Complex) -> Complex) -> Fallible<Self> {
        self.zip(self, span, &mut |number, _| transform(number))
    }

    /// Combines two values of one shape. A plain 0 also stands for the zero vector.
    pub fn zip(&self, other: &Self, span: Span, join: &mut impl FnMut(Complex, Complex) -> Complex) -> Fallible<Self> {
        let zero = Self::from(ZERO);
        let length = self.elements().len().max(other.elements().len());
        if length == 1 {
            return Ok(Self::Number(join(self.number(span)?, other.number(span)?)));
        }
        if self.shape() != other.shape() && *self != zero && *other != zero {
            return Err(Diagnostic::new(span, format!("{} does not match {}", self.describe(), other.describe())));
        }
        let (left, right) = (self.elements().iter().cycle(), other.elements().iter().cycle());
        let elements = left.zip(right).take(length).map(|(a, b)| a.zip(b, span, join));
        Ok(Self::Vector(elements.collect::<Fallible<_>>()?))
    }
}
