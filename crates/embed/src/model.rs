//! Turns a text into a vector.

use std::fs;
use std::path::Path;

use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config, DTYPE};
use tokenizers::{EncodeOptions, Override, Tokenizer};

use crate::error::{Cause, EmbedError};
use crate::files::ModelFiles;

/// Far above the bytes per token of any real text. Used to reject a huge text without tokenizing it.
const MAX_BYTES_PER_TOKEN: usize = 64;

pub struct LocalModel {
    bert: BertModel,
    tokenizer: Tokenizer,
    max_tokens: usize,
}

impl LocalModel {
    /// Loads a folder with `config.json`, `tokenizer.json` and `model.safetensors`, or a Hugging Face model, which is
    /// downloaded unless it is cached. Blocks the thread.
    pub fn load(name_or_folder: &str) -> Result<LocalModel, EmbedError> {
        let files = ModelFiles::find(name_or_folder)?;
        let config: Config = parse_file(&files.config, |bytes| Ok(serde_json::from_slice(&bytes)?))?;
        let tokenizer = parse_file(&files.tokenizer, tokenizers::from_bytes)?;
        let bert = parse_file(&files.weights, |bytes| {
            Ok(BertModel::load(VarBuilder::from_buffered_safetensors(bytes, DTYPE, &Device::Cpu)?, &config)?)
        })?;
        Ok(LocalModel { bert, tokenizer, max_tokens: config.max_position_embeddings })
    }

    /// Returns a unit vector, or `None` if the text exceeds the model's input length, since a truncated text must never
    /// match in the cache. Blocks the thread.
    pub fn embed(&self, text: &str) -> Result<Option<Vec<f32>>, EmbedError> {
        if text.len() > self.max_tokens.saturating_mul(MAX_BYTES_PER_TOKEN) {
            return Ok(None);
        }
        // The tokenizer file's settings would silently truncate a long text, and pad a short one.
        let options = EncodeOptions::default().with_padding(Override::Off).with_truncation(Override::Off);
        let encodings = self.tokenizer.encode(text, &options).wait().map_err(EmbedError::Inference)?;
        let tokens = encodings[0].ids();
        if tokens.len() > self.max_tokens {
            return Ok(None);
        }
        self.normalized_mean_embedding(tokens).map(Some).map_err(|cause| EmbedError::Inference(cause.into()))
    }

    fn normalized_mean_embedding(&self, token_ids: &[u32]) -> candle_core::Result<Vec<f32>> {
        let batch = Tensor::new(token_ids, &Device::Cpu)?.unsqueeze(0)?;
        let mean = self.bert.forward(&batch, &batch.zeros_like()?, None)?.squeeze(0)?.mean(0)?;
        mean.broadcast_div(&mean.sqr()?.sum_all()?.sqrt()?)?.to_vec1()
    }
}

fn parse_file<T>(path: &Path, parse: impl FnOnce(Vec<u8>) -> Result<T, Cause>) -> Result<T, EmbedError> {
    fs::read(path).map_err(Cause::from).and_then(parse).map_err(|cause| EmbedError::File { path: path.into(), cause })
}
