//! Writes the generated CRD files. `make crds` runs this from the repository's root.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for (path, content) in roundel_api::generated_files()? {
        std::fs::write(path, content)?;
    }
    Ok(())
}
