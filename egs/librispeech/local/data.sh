#!/usr/bin/env bash
# LibriSpeech, its lexicon and LMs, and MUSAN, from OpenSLR. docs/stages.md describes how this script is called.
set -euo pipefail
action=$1
corpus_directory=$2
output_directory=$3
shift 3

mirror_url=${OPENSLR_URL:-https://www.openslr.org/resources}
archive_list=${OPENSLR_LISTING:-$(dirname "$0")/archives.txt}

# download_part PART MEMBER: downloads the part's archive, and extracts its directory MEMBER to download/MEMBER.
download_part() {
  local part resource md5
  while read -r part resource md5; do
    if [[ $part == "$1" ]]; then
      khumbu data download "$mirror_url/$resource/$part.tar.gz" "$output_directory/$2" --md5 "$md5" --unpack "$2"
      return
    fi
  done <"$archive_list"
  echo "Error: LibriSpeech has no part \"$1\". $archive_list lists them." >&2
  exit 1
}

# link_existing_directory NAME: links NAME from in or beside --corpus-dir, as in icefall's download/. Fails if absent.
link_existing_directory() {
  local directory link=$output_directory/$1
  for directory in "$corpus_directory/$1" "$corpus_directory/../$1"; do
    if [[ ! $corpus_directory -ef $output_directory && -d $directory && (-L $link || ! -e $link) ]]; then
      ln -sfn "$directory" "$link"
      return
    fi
  done
  return 1
}

# download_language_resources FILE...: downloads files of OpenSLR 11 to download/lm.
download_language_resources() {
  local file
  link_existing_directory lm || true
  for file in "$@"; do
    khumbu data download "$mirror_url/11/$file" "$output_directory/lm/$file"
  done
}

ngram_files=(3-gram.pruned.1e-7.arpa.gz 4-gram.arpa.gz)
for part in "$@"; do
  case $action:$part in
    download:musan) link_existing_directory musan || download_part musan musan ;;
    download:lm) download_language_resources "${ngram_files[@]}" librispeech-lm-norm.txt.gz ;;
    download:ngrams) download_language_resources "${ngram_files[@]}" ;;
    download:lexicon) download_language_resources librispeech-lexicon.txt ;;
    download:*)
      if [[ $corpus_directory -ef $output_directory ]]; then
        download_part "$part" "LibriSpeech/$part"
      fi
      khumbu data find librispeech "$corpus_directory" "$part"
      ;;
    prepare:musan) khumbu data prepare noise download "$output_directory" musan ;;
    prepare:*) khumbu data prepare librispeech "$corpus_directory" "$output_directory" "$part" ;;
  esac
done
