//! Shares pictures of different sizes fairly among a GPU's JPEG engines.
//!
//! nvJPEG deals each batch out in turn, from the first engine on, and takes no notice of what an
//! engine has to do for other batches. So a picture's place in its batch chooses its engine.

use std::cmp::Reverse;

use parking_lot::Mutex;

/// The work that each engine has been given, by the batches that are under way.
#[derive(Default)]
pub struct Engines(Mutex<Vec<u64>>);

/// One batch's work for each engine. It counts until it is dropped.
pub struct Booking<'a>(&'a Engines, Vec<u64>);

impl Engines {
    /// Reorders a batch, so that each picture from the largest down goes to the engine with the
    /// least work that still has a place.
    pub fn book<T>(
        &self,
        count: usize,
        batch: &mut Vec<T>,
        work: impl Fn(&T) -> u64,
    ) -> Booking<'_> {
        batch.sort_by_key(|it| Reverse(work(it)));
        let (mut loads, mut booked) = (self.0.lock(), vec![0; count]);
        loads.resize(count, 0);
        let (mut free, mut placed): (Vec<_>, Vec<_>) = ((0..batch.len()).collect(), Vec::new());
        for picture in batch.drain(..) {
            let best = (0..free.len()).min_by_key(|&index| loads[free[index] % count]);
            let place = free.remove(best.expect("a place for each picture"));
            loads[place % count] += work(&picture);
            booked[place % count] += work(&picture);
            placed.push((place, picture));
        }
        placed.sort_by_key(|&(place, _)| place);
        batch.extend(placed.into_iter().map(|(_, picture)| picture));
        Booking(self, booked)
    }
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        self.0.0.lock().iter_mut().zip(&self.1).for_each(|(load, booked)| *load -= booked);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_pictures_avoid_an_engine_while_it_is_busy() {
        let engines = Engines::default();
        let [mut first, mut second, mut third] = [vec![90], vec![1, 50, 2, 40, 3], vec![1, 50]];
        let bookings = [&mut first, &mut second].map(|batch| engines.book(3, batch, |&it| it));
        assert_eq!(second, [2, 50, 40, 1, 3]);
        drop(bookings);
        engines.book(3, &mut third, |&it| it);
        assert_eq!(third, [50, 1]);
    }
}
