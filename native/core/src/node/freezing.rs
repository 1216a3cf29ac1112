//! Keeping mats as they are, for work that will read them later.

use super::facade::Node;
use super::handles::OpenOptions;
use super::sharing::ShareOptions;
use crate::{Access, Mat, Promise, Result, Wait};

impl Node {
    /// A read-only mat with the bytes of each of these. Until it is released, writes to its buffer
    /// are refused as for any reader. `options` are those of a read handle with one open.
    pub fn freeze_all(
        &'static self,
        mats: &[Mat],
        options: &ShareOptions,
        wait: Wait,
    ) -> Result<Promise<Vec<Mat>>> {
        // A reader's lease excludes writes already, so its owner need not be asked, or be running.
        let duplicate_reader = |mat: &Mat| {
            let using = mat.reference.acquire()?;
            let is_reader = using.access == Access::Read && using.lease().is_some();
            let reference = is_reader.then(|| self.duplicate(mat)).transpose()?;
            Ok(reference.map(|reference| Mat { reference, layout: mat.layout.clone() }))
        };
        let readers = mats.iter().map(duplicate_reader).collect::<Result<Vec<_>>>()?;
        let others = mats.iter().zip(&readers).filter(|(_, reader)| reader.is_none());
        let others: Vec<_> = others.map(|(mat, _)| mat.clone()).collect();
        let (deadline, site) = (options.deadline, options.site.clone());
        let open = move |shares: super::Shares| {
            let options = OpenOptions { deadline, provisional: false, site };
            // The shares are never committed, so a failure revokes them.
            self.open_all(shares.handles(), options).map(move |opened| {
                let mut opened = opened?.into_iter().zip(shares.handles());
                let mut next = || {
                    let (reference, handle) = opened.next().expect("one for each that was shared");
                    Mat { reference, layout: handle.layout().clone() }
                };
                Ok(readers.into_iter().map(|reader| reader.unwrap_or_else(&mut next)).collect())
            })
        };
        match self.share_all(&others, options, wait)?.now() {
            Ok(shares) => shares.map(open),
            Err(forwarded) => {
                let (resolver, promise) = Promise::pending();
                forwarded.then(|shares| resolver.follow(shares.map(open)));
                Ok(promise)
            }
        }
    }
}
