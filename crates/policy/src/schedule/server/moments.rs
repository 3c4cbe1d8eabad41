//! The mean and standard deviation of a set of samples.

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moments {
    pub count: f64,
    sum: f64,
    sum_of_squares: f64,
}

impl Moments {
    pub fn add(&mut self, sample: f64) {
        self.count += 1.0;
        self.sum += sample;
        self.sum_of_squares += sample * sample;
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.count.max(1.0)
    }

    pub fn deviation(&self) -> f64 {
        ((self.sum_of_squares - self.sum * self.mean()).max(0.0) / (self.count - 1.0).max(1.0)).sqrt()
    }
}
