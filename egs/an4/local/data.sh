#!/usr/bin/env bash
# CMU AN4: 50 minutes of spelt names, numbers and commands. docs/stages.md describes how this script is called.
set -euo pipefail
action=$1 corpus=$2 out=$3
shift 3

url=${AN4_URL:-https://github.com/cmusphinx/an4/archive/b567d132f43304e70a2b2eca6077f22255311812.tar.gz}

if [[ $action == download && $corpus -ef $out ]]; then
  khumbu data download "$url" "$out/an4" --unpack 'an4*'
  ln -sfn an4/etc "$out/etc" # So that configs find {corpus}/etc/an4.dic either way.
fi
if [[ -d $corpus/an4 ]]; then
  corpus=$corpus/an4
fi

case $action in
  download) khumbu data find an4 "$corpus" "$@" ;;
  prepare) khumbu data prepare an4 "$corpus" "$out" "$@" ;;
esac
