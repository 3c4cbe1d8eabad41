//! Encrypts a stored value under a key derived from what it is looked up by, so that the store alone reveals neither.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};

pub struct Cipher {
    /// The name to store the value under: 32 hex digits.
    pub name: String,
    key: RandomizedNonceKey,
}

impl Cipher {
    pub(crate) fn derive(material: &[u8]) -> Option<Cipher> {
        let name = const_hex::encode(&blake3::derive_key("tidegate carried name", material)[..16]);
        let key = RandomizedNonceKey::new(&AES_256_GCM, &blake3::derive_key("tidegate carried value", material));
        Some(Cipher { name, key: key.ok()? })
    }

    pub fn encrypt(&self, mut value: Vec<u8>) -> Option<Vec<u8>> {
        let nonce = self.key.seal_in_place_append_tag(Aad::empty(), &mut value).ok()?;
        value.extend_from_slice(nonce.as_ref());
        Some(value)
    }

    /// `None` if `stored` is damaged, or was encrypted under another key.
    pub fn decrypt<'a>(&self, stored: &'a mut [u8]) -> Option<&'a [u8]> {
        let (sealed, nonce) = stored.split_last_chunk_mut::<NONCE_LEN>()?;
        Some(self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed).ok()?)
    }
}
