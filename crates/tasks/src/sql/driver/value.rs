//! The parameters of statements, and the cells of result rows.

use std::borrow::Cow;

use tidegate_policy::Time;

use crate::{Error, Name, State};

/// A null keeps its type, which Postgres needs.
pub enum Value<'a> {
    Integer(Option<i64>),
    Real(Option<f64>),
    Text(Option<Cow<'a, str>>),
}

/// Converts the arguments to a slice of [`Value`]s.
macro_rules! values {
    ($($value:expr),* $(,)?) => { &[$($crate::sql::driver::Value::from($value)),*] };
}
pub(crate) use values;

macro_rules! into_value {
    ($($kind:ty => $variant:ident($convert:expr)),* $(,)?) => {$(
        impl<'a> From<Option<$kind>> for Value<'a> {
            fn from(value: Option<$kind>) -> Value<'a> {
                Value::$variant(value.map($convert))
            }
        }

        impl<'a> From<$kind> for Value<'a> {
            fn from(value: $kind) -> Value<'a> {
                Some(value).into()
            }
        }
    )*};
}

into_value! {
    i64 => Integer(i64::from),
    u32 => Integer(i64::from),
    u64 => Integer(|count| count.try_into().unwrap_or(i64::MAX)),
    Time => Real(|time| time.0),
    &'a str => Text(Cow::from),
    &'a Name => Text(|name| Cow::from(&**name)),
    String => Text(Cow::from),
    State => Text(|state| state.to_string().into()),
}

/// One row of a result.
pub trait Cells {
    fn integer(&self, column: usize) -> Result<Option<i64>, Error>;
    fn real(&self, column: usize) -> Result<Option<f64>, Error>;
    fn text(&self, column: usize) -> Result<Option<&str>, Error>;
}

pub trait FromCell: Sized {
    fn read(cells: &dyn Cells, column: usize) -> Result<Self, Error>;
}

impl dyn Cells + '_ {
    pub fn get<T: FromCell>(&self, column: usize) -> Result<T, Error> {
        T::read(self, column)
    }
}

macro_rules! from_cell {
    ($($kind:ty => $getter:ident($convert:expr)),* $(,)?) => {$(
        impl FromCell for Option<$kind> {
            fn read(cells: &dyn Cells, column: usize) -> Result<Option<$kind>, Error> {
                cells.$getter(column)?.map($convert).transpose()
            }
        }

        impl FromCell for $kind {
            fn read(cells: &dyn Cells, column: usize) -> Result<$kind, Error> {
                cells.get::<Option<$kind>>(column)?.ok_or_else(|| Error::Damaged("a record has an empty field".into()))
            }
        }
    )*};
}

from_cell! {
    i64 => integer(Ok),
    u64 => integer(|count| Ok(count.cast_unsigned())),
    bool => integer(|flag| Ok(flag != 0)),
    Time => real(|seconds| Ok(Time(seconds))),
    String => text(|text| Ok(text.into())),
    Name => text(|text| Ok(text.into())),
    State => text(|text| text.parse().map_err(|_| Error::Damaged(format!("{text:?} is not the state of a run")))),
}

pub trait FromRow: Sized {
    fn from_row(cells: &dyn Cells) -> Result<Self, Error>;
}

impl<T: FromCell> FromRow for T {
    fn from_row(cells: &dyn Cells) -> Result<T, Error> {
        cells.get(0)
    }
}

impl FromRow for () {
    fn from_row(_: &dyn Cells) -> Result<(), Error> {
        Ok(())
    }
}

macro_rules! from_row_for_tuples {
    ($(($($kind:ident $column:tt),*)),*) => {$(
        impl<$($kind: FromCell),*> FromRow for ($($kind,)*) {
            fn from_row(cells: &dyn Cells) -> Result<Self, Error> {
                Ok(($(cells.get($column)?,)*))
            }
        }
    )*};
}

from_row_for_tuples!((A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3), (A 0, B 1, C 2, D 3, E 4));
