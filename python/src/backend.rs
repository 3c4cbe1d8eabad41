//! Calls to models.

use std::convert::identity;
use std::pin::Pin;
use std::task::Poll;

use futures_core::Stream;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use tidegate::{BackendBuilder, Event, Need, Request, binding};
use tidegate_engine::config::Kind;

use crate::errors::to_exception;
use crate::json::encode;
use crate::pending::Pending;
use crate::reply::PyReply;
use crate::scope::Scope;
use crate::settings::{Fields, env_reader};

#[pyclass(frozen, module = "tidegate._native")]
pub struct Backend(tidegate::Backend);

#[pymethods]
impl Backend {
    #[new]
    fn new(vendor: &str, fields: &Bound<PyDict>, get_env: &Bound<PyAny>) -> PyResult<Backend> {
        let fields = Fields(fields);
        let vendor = [Kind::Openai, Kind::Anthropic, Kind::Gemini].into_iter().find(|kind| kind.name() == vendor);
        let mut builder = BackendBuilder::new(vendor, &fields.text("model")?.unwrap_or_default(), identity);
        // Folding over an `Option` calls the setter only if the field is set.
        builder = fields.text("api_key")?.into_iter().fold(builder, BackendBuilder::api_key);
        builder = fields.text("base_url")?.into_iter().fold(builder, BackendBuilder::base_url);
        builder = fields.retry()?.into_iter().fold(builder, BackendBuilder::retry);
        builder = fields.duration("max_wait")?.into_iter().fold(builder, BackendBuilder::max_wait);
        builder = fields.duration("timeout")?.into_iter().fold(builder, BackendBuilder::timeout);
        builder = fields.headers()?.into_iter().fold(builder, |builder, (name, value)| builder.header(name, value));
        builder.build_in(&env_reader(get_env)).map(Backend).map_err(to_exception)
    }

    fn prepare(
        &self,
        scope: &Scope,
        messages: &Bound<PyAny>,
        options: &Bound<PyDict>,
        fields: &Bound<PyDict>,
    ) -> PyResult<Call> {
        let fields = Fields(fields);
        let mut request = Request::from_json(encode("messages", messages)?);
        for (name, value) in options {
            let name = name.extract::<String>()?;
            request = request.set_json(&name, encode(&name, &value)?);
        }
        for (name, value) in fields.headers()? {
            request = request.header(&name, &value);
        }
        if fields.get("stream", "True or False")? == Some(false) {
            request = request.unstreamed();
        }
        let call = scope.0.clone().enter(|| self.0.prepare(request)).map_err(to_exception)?;
        Ok(Call(Mutex::new(Some(call))))
    }

    fn reserve(&self, scope: &Scope, need: &Bound<PyDict>) -> PyResult<Pending> {
        let need = Need { calls: Fields(need).count("calls")?, tokens: Fields(need).count("tokens")? };
        let backend = self.0.clone();
        let reserving = async move { Ok(Reservation(Some(backend.reserve(need).await?))) };
        Ok(Pending::from_future(scope.0.clone().run(reserving)))
    }
}

#[pyclass(module = "tidegate._native")]
pub struct Reservation(Option<tidegate::Reservation>);

#[pymethods]
impl Reservation {
    fn scope(&self) -> Scope {
        Scope(self.0.as_ref().map(tidegate::Reservation::scope).unwrap_or_default())
    }

    fn release(&mut self) {
        self.0 = None;
    }
}

#[pyclass(frozen, module = "tidegate._native")]
pub struct Call(Mutex<Option<binding::Call>>);

impl Call {
    fn take(&self) -> PyResult<binding::Call> {
        self.0.lock().take().ok_or_else(|| PyRuntimeError::new_err("this call has been started already"))
    }
}

#[pymethods]
impl Call {
    fn complete(&self) -> PyResult<Pending> {
        let call = self.take()?;
        Ok(Pending::from_future(async { call.complete().await.map(PyReply) }))
    }

    /// Yields lists of the text chunks received since the last poll, and finally the reply.
    fn chat(&self) -> PyResult<Pending> {
        let (mut chat, mut outcome) = (self.take()?.chat(), None);
        Ok(Pending::from_poll_fn(move |py, cx| {
            let texts = PyList::empty(py);
            while outcome.is_none() {
                match Pin::new(&mut chat).poll_next(cx) {
                    Poll::Ready(Some(Ok(Event::Text(text)))) => texts.append(text)?,
                    Poll::Ready(Some(Ok(Event::ToolCall(_)))) => {}
                    Poll::Ready(Some(Ok(Event::End(reply)))) => outcome = Some(Ok(PyReply(*reply))),
                    Poll::Ready(Some(Err(error))) => outcome = Some(Err(error)),
                    Poll::Ready(None) | Poll::Pending => break,
                }
            }
            match outcome.take_if(|_| texts.is_empty()) {
                Some(outcome) => Poll::Ready(outcome.map_err(to_exception)?.into_py_any(py)),
                None if texts.is_empty() => Poll::Pending,
                None => Poll::Ready(texts.into_py_any(py)),
            }
        }))
    }
}
