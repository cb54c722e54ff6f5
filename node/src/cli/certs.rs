//! `toklat certs`

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use toklat_cluster_config::ConfigFile;

use super::files::{self, Readers};
use super::output::say;
use super::{authority, names, unless_any};
use crate::failure::Failure;
use crate::net::{Holder, TLS_DIR};

#[derive(clap::Args)]
#[command(after_help = "\
The files go in tls/, beside the configuration. None is replaced, except by --renew.
Running nodes take up new files within seconds.

Examples:
  toklat certs
  toklat certs --node n2 --out n2-bundle
  toklat certs --renew")]
pub struct Args {
    /// Write a folder to copy to this node's host, without the CA's key
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Where that folder goes [default: NAME-bundle]
    #[arg(long, value_name = "DIR", requires = "node")]
    out: Option<PathBuf>,
    /// Issue the node and operator certificates anew, for the same keys
    #[arg(long)]
    renew: bool,
}

pub fn run(args: Args, config: &ConfigFile) -> Result<(), Failure> {
    let wanted = match &args.node {
        Some(name) => vec![Holder::Node(names::node(&config.cluster, name)?.name.clone())],
        None => holders(config),
    };
    let mut tls = TlsDir { renews: args.renew, ..TlsDir::of(config) };
    let result = tls.complete(&wanted);
    for path in &tls.made {
        say!("Wrote {}", path.display());
    }
    result?;
    let Some(name) = args.node else {
        if tls.made.is_empty() {
            say!("Nothing is missing from {}.", tls.dir.display());
        }
        return Ok(());
    };
    let out = args.out.unwrap_or_else(|| format!("{name}-bundle").into());
    write_bundle(config, &wanted[0], &out, args.renew)?;
    say!("The bundle of node {name} is in {}. It holds that node's key.", out.display());
    say!("Copy it to the node's host, and run `toklat node {name}` in it.");
    Ok(())
}

/// All that the cluster needs, without a word.
pub fn make_missing(config: &ConfigFile) -> Result<(), Failure> {
    TlsDir::of(config).complete(&holders(config))
}

pub fn holders(config: &ConfigFile) -> Vec<Holder> {
    let nodes = config.cluster.nodes.iter().map(|node| Holder::Node(node.name.clone()));
    nodes.chain([Holder::Operator]).collect()
}

struct TlsDir<'a> {
    config: &'a ConfigFile,
    dir: PathBuf,
    renews: bool,
    made: Vec<PathBuf>,
}

impl TlsDir<'_> {
    fn of(config: &ConfigFile) -> TlsDir<'_> {
        TlsDir { config, dir: config.path.with_file_name(TLS_DIR), renews: false, made: Vec::new() }
    }

    fn complete(&mut self, holders: &[Holder]) -> Result<(), Failure> {
        let authority = self.authority()?;
        let failures = holders.iter().filter_map(|holder| self.equip(&authority, holder).err());
        unless_any(failures.map(|failure| failure.to_string()).collect())
    }

    /// The CA's certificate, which is made unless others depend on a lost one.
    fn authority(&mut self) -> Result<String, Failure> {
        let path = self.path("ca", "crt");
        if let Some(certificate) = files::read_if_present(&path)? {
            return Ok(certificate);
        }
        let mut issued = holders(self.config).into_iter().map(|h| self.path(&h.file_stem(), "crt"));
        if let Some(issued) = issued.find(|path| path.exists()) {
            return Err(Failure::Failed(format!(
                "{} is missing, and a new CA would not know {}. Copy ca.crt from a node, or \
                 move {} away to start anew",
                path.display(),
                issued.display(),
                self.dir.display()
            )));
        }
        let key = self.key("ca")?;
        let certificate = authority::self_signed(&self.config.cluster.name, &key)
            .map_err(|error| Failure::of_file("make", &path, error))?;
        self.create(path, &certificate, Readers::Anyone)?;
        Ok(certificate)
    }

    fn equip(&mut self, authority: &str, holder: &Holder) -> Result<(), Failure> {
        let stem = holder.file_stem();
        let path = self.path(&stem, "crt");
        if let Some(certificate) = files::read_if_present(&path)?.filter(|_| !self.renews) {
            let unusable = |cause: &dyn Display| {
                let advice = "To have a new one made, remove it and its key";
                Failure::of_file("use", &path, format!("{cause}. {advice}"))
            };
            let key = files::read_if_present(&self.path(&stem, "key"))?;
            let key = key.ok_or_else(|| unusable(&format!("{stem}.key is missing")))?;
            return authority::verify(authority, holder, &certificate, &key)
                .map_err(|error| unusable(&error));
        }
        let cannot_make = |cause: &dyn Display| Failure::of_file("make", &path, cause);
        let ca_key = files::read_if_present(&self.path("ca", "key"))?.ok_or_else(|| {
            cannot_make(&"the CA's key, ca.key, is not here. Run `toklat certs` where it is")
        })?;
        let key = self.key(&stem)?;
        let certificate = authority::issue(authority, &ca_key, holder, &key).map_err(|error| {
            cannot_make(&format!("ca.crt, ca.key or {stem}.key is damaged: {error}"))
        })?;
        authority::verify(authority, holder, &certificate, &key).map_err(|error| {
            cannot_make(&format!("what ca.key signs would be refused: {error}"))
        })?;
        files::replace(&path, &certificate, Readers::Anyone)?;
        self.made.push(path);
        Ok(())
    }

    /// A key is written before its certificate, so an interrupted run leaves one to go on with.
    fn key(&mut self, stem: &str) -> Result<String, Failure> {
        let path = self.path(stem, "key");
        if let Some(key) = files::read_if_present(&path)? {
            return Ok(key);
        }
        let key = authority::new_key().map_err(|error| Failure::of_file("make", &path, error))?;
        self.create(path, &key, Readers::Owner)?;
        Ok(key)
    }

    fn create(&mut self, path: PathBuf, contents: &str, readers: Readers) -> Result<(), Failure> {
        files::create(&path, contents, readers)?;
        self.made.push(path);
        Ok(())
    }

    fn path(&self, stem: &str, extension: &str) -> PathBuf {
        self.dir.join(format!("{stem}.{extension}"))
    }
}

fn write_bundle(
    config: &ConfigFile,
    holder: &Holder,
    out: &Path,
    renews: bool,
) -> Result<(), Failure> {
    let stem = holder.file_stem();
    let credential = |name: String, readers| {
        (config.dir.join(TLS_DIR).join(&name), out.join(TLS_DIR).join(&name), readers)
    };
    let copies = [
        (config.path.clone(), out.join("cluster.toml"), files::readers_of(&config.cluster)),
        credential("ca.crt".to_owned(), Readers::Anyone),
        credential(format!("{stem}.crt"), Readers::Anyone),
        credential(format!("{stem}.key"), Readers::Owner),
    ];
    if out.join(TLS_DIR).join("ca.key").exists() {
        let out = out.display();
        return Err(Failure::Usage(format!("{out} holds a CA's key; give --out a new folder")));
    }
    for (from, to, readers) in copies {
        let contents = fs::read_to_string(&from).map_err(|e| Failure::of_file("read", &from, e))?;
        match files::read_if_present(&to)? {
            None => files::create(&to, &contents, readers)?,
            Some(present) if present == contents => {}
            Some(_) if renews => files::replace(&to, &contents, readers)?,
            Some(_) => {
                let cause = "another file is there. Remove it, or give --out a new folder";
                return Err(Failure::of_file("write", &to, cause));
            }
        }
    }
    Ok(())
}
